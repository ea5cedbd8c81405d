"""Estimates an H100's time for real code: traces it on the null GPU, prices each call, and replays them."""
