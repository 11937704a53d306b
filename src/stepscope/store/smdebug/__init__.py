"""Reading the folders that smdebug wrote. Nothing here writes."""
