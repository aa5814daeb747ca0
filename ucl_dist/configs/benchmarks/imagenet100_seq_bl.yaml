# Seq-ImageNet-100 with blurred boundaries: a quarter of a task mixes on each side.
include: [imagenet100_seq]
stream: {order: blurred, blur: 0.25}
