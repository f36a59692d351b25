"""Reads networks as JSON, and prints when SimGrid ends each flow. It runs under the system's Python."""

import json
import sys

import simgrid

# Plain max-min sharing: no slow start, window, acknowledgements or bandwidth corrections.
SETTINGS = ("network/model:CM02", "network/crosstraffic:0", "network/TCP-gamma:0", "surf/precision:1e-12")


def add_network(zone, name, network, ends):
    links = [zone.create_link(f"{name} link {i}", rate).seal() for i, rate in enumerate(network["capacity"])]
    for index, flow in enumerate(network["flows"]):
        source, target = (zone.create_host(f"{name} {end} {index}", 1.0).seal() for end in ("from", "to"))
        route = [simgrid.LinkInRoute(links[link]) for link in flow["links"]]
        zone.add_route(source.netpoint, target.netpoint, None, None, route, False)
        yield source, sender(source, target, flow, ends, index)


def sender(source, target, flow, ends, index):
    def run():
        simgrid.this_actor.sleep_for(flow["start_s"])
        simgrid.Comm.sendto(source, target, flow["size_bytes"])
        ends[index] = simgrid.Engine.clock

    return run


def main():
    engine = simgrid.Engine(["simgrid", *(f"--cfg={setting}" for setting in SETTINGS)])
    zone, networks = simgrid.NetZone.create_full_zone("all"), json.load(sys.stdin)
    ends = [[None] * len(network["flows"]) for network in networks]
    senders = [one for i, network in enumerate(networks) for one in add_network(zone, i, network, ends[i])]
    zone.seal()
    for host, run in senders:
        simgrid.Actor.create("sender", host, run)
    engine.run()
    print(json.dumps(ends))


if __name__ == "__main__":
    main()
