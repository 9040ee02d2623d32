"""Each module measures one thing, in `run(rig, settings) -> Findings`."""
