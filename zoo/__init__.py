"""Small trainings with known faults, their mended twins and healthy look-alikes, and a runner that scores them."""
