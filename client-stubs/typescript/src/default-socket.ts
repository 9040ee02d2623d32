import { existsSync, statSync } from "node:fs";
import { dirname } from "node:path";

/**
 * Where the daemon is, unless `socket` or `$TENSORLEASE_SOCKET` says otherwise. If its folder is
 * absent, a user other than root has a socket of their own instead.
 */
export const DEFAULT_SOCKET = "/run/tensorlease/tensorlease.sock";

/** Follows the rule in protocol.md, as the daemon does. */
export function defaultSocket(): string {
  const uid = process.geteuid?.();
  if (!uid || existsSync(dirname(DEFAULT_SOCKET))) {
    return DEFAULT_SOCKET;
  }
  const folder = [process.env.XDG_RUNTIME_DIR, `/run/user/${uid}`, process.env.HOME].find(
    (path) => path && existsSync(path) && statSync(path).uid === uid,
  );
  return folder ? `${folder}/.tensorlease/tensorlease.sock` : DEFAULT_SOCKET;
}
