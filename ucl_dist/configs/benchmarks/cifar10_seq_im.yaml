# Seq-CIFAR-10, imbalanced: tasks of 5,000 or 2,500 images.
include: [cifar10_seq]
stream: {order: imbalanced, short_tasks: [0, 2, 4, 5, 7, 8], short_share: 0.5}
