"""One live step of the particle filter on the room, with its result read on the host."""

import jax

import jaxfd as fd
from benchmarks import live_grid, room
from benchmarks.room_particles import PARTICLES, bootstrap

TITLE, PEER = "A live step of 10,000 particles", "NumPy"
OURS_UNITS = PEER_UNITS = 200
reference = live_grid.reference


def ours():
    key = jax.random.key(0)
    return live_grid.live(fd.ParticleFilter(room.system(), room.monitor(), PARTICLES, key=key))


def peer():
    return lambda: bootstrap(live_grid.YS, live_grid.US, PARTICLES)
