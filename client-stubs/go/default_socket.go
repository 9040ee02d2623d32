package tensorlease

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
)

// DefaultSocket is where the daemon is, unless [WithSocket] or $TENSORLEASE_SOCKET says otherwise.
// If its folder is absent, a user other than root has a socket of their own instead.
const DefaultSocket = "/run/tensorlease/tensorlease.sock"

// defaultSocket follows the rule in protocol.md, as the daemon does.
func defaultSocket() string {
	uid := os.Geteuid()
	if _, err := os.Stat(filepath.Dir(DefaultSocket)); uid == 0 || err == nil {
		return DefaultSocket
	}
	folders := []string{os.Getenv("XDG_RUNTIME_DIR"), fmt.Sprint("/run/user/", uid), os.Getenv("HOME")}
	for _, folder := range folders {
		var file syscall.Stat_t
		if syscall.Stat(folder, &file) == nil && int(file.Uid) == uid {
			return folder + "/.tensorlease/tensorlease.sock"
		}
	}
	return DefaultSocket
}
