#pragma once

namespace tensorlease::daemon {

// Each engine sizes /dev/shm in its own way, and the daemon cannot tell which one runs it.
inline constexpr const char* kHowToEnlargeShm =
    "raise the emptyDir's sizeLimit in a pod or the volume's size in Compose, or raise --shm-size "
    "with docker run";

}  // namespace tensorlease::daemon
