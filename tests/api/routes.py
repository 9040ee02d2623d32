"""A route is the framing that a request comes in by, and the port of Triton's that it goes out to.

A test that uses `client` or `connect` runs on both framings with the HTTP port in use, unless one
of these marks says otherwise.
"""

import pytest

every_route = pytest.mark.parametrize("route", ["grpc-grpc", "grpc-http", "lane-grpc", "lane-http"])
both_framings = pytest.mark.parametrize("route", ["grpc-http", "lane-http"])
both_ports = pytest.mark.parametrize("route", ["lane-grpc", "lane-http"])
lane_only = pytest.mark.parametrize("route", ["lane-http"])
grpc_only = pytest.mark.parametrize("route", ["grpc-http"])
