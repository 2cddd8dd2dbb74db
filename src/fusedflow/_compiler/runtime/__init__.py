"""Running a fused program: its plan, its threads and its memory."""
