"""Images with boxes, annotated as Pascal VOC XML, COCO JSON or YOLO text."""
