"""Runs every set-up under one side, `original` or `ours`, and writes what its trials say as JSON."""

import json
import os
import sys


def refuse_the_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print(f"the network was asked for: {arguments}", file=sys.stderr, flush=True)
        os._exit(3)


if __name__ == "__main__":
    side, folder, *others = sys.argv[1:]
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.environ.update(SMDEBUG_LOG_LEVEL="error", SMDEBUG_TRAINING_END_DELAY_REFRESH="0")
    sys.addaudithook(refuse_the_network)
    if side == "ours":
        import stepscope

        stepscope.compat.install()
    import set_ups
    import smdebug
    import torch

    assert ("stepscope" in smdebug.__name__) == (side == "ours")
    found = {}
    for name, program in set_ups.SET_UPS.items():
        torch.manual_seed(0)
        program(f"{folder}/{name}")
        found[name] = [set_ups.answers(f"{each}/{name}") for each in (folder, *others)]
    with open(f"{folder}/answers.json", "w") as file:
        json.dump(found, file)
