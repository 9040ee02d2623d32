"""A client that gets into the state named by its argument, says so, and waits to be killed."""

import os
import sys

import tensorlease

state = sys.argv[1]
client = tensorlease.connect()
io = client.model("slow").lease()
io.infer({"INPUT0": [1, 2, 3, 4]})

if state == "forked" and os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
if state == "in a sequence":
    total = client.model("running_sum").sequence()
    total.infer({"INPUT0": [5]})
print("ready", flush=True)

if state == "inferring":
    io.infer(parameters={"gate": sys.argv[2]})
while state == "leasing":
    client.lease(4 << 20).release()
    client.trim()
sys.stdin.readline()
print(io.infer()["OUTPUT0"].tolist(), flush=True)
