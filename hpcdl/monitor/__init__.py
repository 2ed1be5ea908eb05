"""What a run tells of itself: the console, its log, events and timeline."""
