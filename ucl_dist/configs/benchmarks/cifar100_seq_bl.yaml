# Seq-CIFAR-100 with blurred boundaries: a quarter of a task mixes on each side.
include: [cifar100_seq]
stream: {order: blurred, blur: 0.25}
