# Seq-CIFAR-10 with blurred boundaries: a quarter of a task mixes on each side.
include: [cifar10_seq]
stream: {order: blurred, blur: 0.25}
