"""Records, boxes, IoU and NMS, transforms and errors, which every other package shares."""
