"""The square-root Kalman filter and smoother, on plain arrays."""
