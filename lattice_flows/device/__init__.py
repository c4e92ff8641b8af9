"""All that depends on the hardware: devices and processes, precision, memory, random numbers and batch sizes."""
