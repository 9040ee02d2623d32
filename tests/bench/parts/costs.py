"""What the daemon does for one request, in counts. tests/costs holds it to them.

strace counts the system calls of all of the daemon's threads, and a preloaded library counts its
allocations, with polling off.
"""

from bench.findings import Findings, Table
from bench.rig import Rig, Settings
from costs.counting import ROUTES, count


def run(rig: Rig, settings: Settings) -> Findings:
    found = {route.name: count(rig.triton, route, 20 * settings.rounds) for route in ROUTES}
    rows = [
        [name, f"{cost.system_calls:.1f}", f"{cost.allocations:.0f}", f"{cost.hand_offs:.1f}"]
        for name, cost in found.items()
    ]
    header = ["", "System calls", "Allocations", "Thread hand-offs"]
    return Findings(found, [Table("The daemon's work for one request", header, rows)])
