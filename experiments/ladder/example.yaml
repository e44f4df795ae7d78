# What tiles are worth, on the CPU and on a device. Each key is a flag of experiments.ladder.
routines: [ikj, tiled, coalesced, local-tiles]
device: 0
size: 1500
device_size: 0
block_size: [64, 128, 256]
work_group: 16
json: tiles.json
image: tiles.png
