"""Face tracking in videos: detection across frames, shot boundaries and the tracker."""
