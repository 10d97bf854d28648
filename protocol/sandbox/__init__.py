"""What passes between the supervisor and a confined worker, and how the supervisor checks it."""
