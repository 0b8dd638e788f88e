"""Track a vehicle by fusing two sensors: rough satellite fixes and a precise velocity meter.

The fixes stop in a tunnel. Velocities alone would drift, and fixes alone would jump about.
The data are simulated.
"""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np

import pymc_lgs as lgs

STEPS, TUNNEL = 120, slice(55, 85)
FIX_SD, METER_SD, PUSH_SD = 8.0, 0.5, 0.4
rng = np.random.default_rng(4)

# The state is (east, north, eastward velocity, northward velocity). Each is read by one sensor.
velocity = np.array([3, 1]) + rng.normal(0, PUSH_SD, (STEPS, 2)).cumsum(axis=0)
position = velocity.cumsum(axis=0) - velocity
noise_sd = np.repeat([FIX_SD, METER_SD], 2)
both = rng.normal(np.hstack([position, velocity]), noise_sd)
both[TUNNEL, :2] = np.nan
fixes_only = both * [1, 1, np.nan, np.nan]

system = lgs.StateSpaceSystem(
    transition=np.eye(4) + np.eye(4, k=2),
    transition_cov=[0, 0, PUSH_SD**2, PUSH_SD**2],
    observation_cov=noise_sd**2,
    initial_cov=[20**2, 20**2, 5**2, 5**2],
)
tracks = {"fixes only": system.smooth(fixes_only), "fused": system.smooth(both)}

az.style.use("arviz-variat")
figure, (route, doubt) = plt.subplots(1, 2, figsize=(12, 5))
route.plot(*both[:, :2].T, ".", color="0.6", label="fixes")
route.plot(*position.T, "--", color="0.15", label="truth", zorder=3)
for (label, track), colour in zip(tracks.items(), ("C1", "C0")):
    miss = np.sqrt(np.mean((track.mean[:, :2] - position) ** 2))
    print(f"{label}: the track errs by {miss:.1f} m")
    route.plot(*track.mean[:, :2].T, color=colour, linewidth=2, label=label)
    doubt.plot(track.sd[:, 0], color=colour, linewidth=2, label=label)
doubt.axvspan(TUNNEL.start, TUNNEL.stop - 1, color="0.9", label="tunnel")
route.set(title="The route", xlabel="east (m)", ylabel="north (m)")
doubt.set(title="Its uncertainty", xlabel="time (s)", ylabel="sd of east (m)", ylim=(0, None))
route.legend()
doubt.legend()
figure.savefig("tracking.png")
