"""Checkouts share Cargo's target folder, and none gets what another has built."""

import os
import shutil
import subprocess

from conformance.languages import environment_of
from support import ROOT

MANIFEST = '[package]\nname = "which"\nversion = "0.1.0"\nedition = "2024"\n'
LOCK = 'version = 4\n\n[[package]]\nname = "which"\nversion = "0.1.0"\n'
BUILD = 'fn main() { println!("cargo::rerun-if-changed=Cargo.lock"); }\n'
LIBRARY = """
/// ```
/// assert_eq!(which::NAME, "{name}");
/// ```
pub const NAME: &str = "{name}";
"""


def make_checkout(root):
    shutil.copytree(ROOT / "scripts", root / "scripts")
    shutil.copy(ROOT / "dev", root)
    crate = root / "client-stubs/rust"
    (crate / "src").mkdir(parents=True)
    files = {"Cargo.toml": MANIFEST, "Cargo.lock": LOCK, "build.rs": BUILD}
    for name, text in (files | {"src/lib.rs": LIBRARY.format(name=root.name)}).items():
        (crate / name).write_text(text)
        os.utime(crate / name, (1, 1))
    return root


def test_each_checkout_tests_its_own_library(tmp_path):
    env = environment_of("rust") | {"TENSORLEASE_CACHE": str(tmp_path / "cache")}
    for root in [make_checkout(tmp_path / name) for name in ("first", "second")]:
        command = ["./dev", "language", "rust", "test"]
        done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
        assert "1 passed" in done.stdout, done.stdout + done.stderr
