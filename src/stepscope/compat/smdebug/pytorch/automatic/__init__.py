"""The hook of a training job, which saves tensors with no change to the script and puts nothing on its model."""
