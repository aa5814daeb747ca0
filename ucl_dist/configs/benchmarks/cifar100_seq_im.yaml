# Seq-CIFAR-100, imbalanced: tasks of 2,500 or 1,200 images.
include: [cifar100_seq]
stream: {order: imbalanced, short_tasks: [0, 4, 9, 14, 19], short_share: 0.48}
