# Seq-ImageNet-100, imbalanced: tasks of 12,000 or 6,000 images.
include: [imagenet100_seq]
stream: {order: imbalanced, short_tasks: [0, 2, 4, 5, 7, 8], short_share: 0.5}
