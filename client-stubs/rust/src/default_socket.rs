//! Where the daemon is if nobody says. It and every client follow the rule in protocol.md.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub(crate) fn default_socket() -> PathBuf {
    users_own().unwrap_or_else(|| "/run/tensorlease/tensorlease.sock".into())
}

fn users_own() -> Option<PathBuf> {
    // The standard library has no `geteuid`.
    let uid = owner(Path::new("/proc/self"))?;
    if uid == 0 || Path::new("/run/tensorlease").exists() {
        return None;
    }
    let folders = [
        env::var_os("XDG_RUNTIME_DIR"),
        Some(format!("/run/user/{uid}").into()),
        env::var_os("HOME"),
    ];
    let mut folders = folders.into_iter().flatten().map(PathBuf::from);
    let folder = folders.find(|folder| owner(folder) == Some(uid))?;
    Some(folder.join(".tensorlease/tensorlease.sock"))
}

fn owner(path: &Path) -> Option<u32> {
    Some(path.metadata().ok()?.uid())
}
