# What `ucl-dist reproduce NAME` gave us at full size: an accuracy for each seed, and any keys that we added.
mieb_dinov2_cifar10: {accuracies: [93.08]}
mieb_dinov2_cifar100: {accuracies: [77.41]}
cmp_mcc_muon_cifar100: {accuracies: [50.51], words: [train.precision=bf16]}
cmp_byol_cifar100: {accuracies: [34.02], words: [train.precision=bf16, train.compile=true]}
cmp_simsiam_cifar100: {accuracies: [28.85], words: [train.precision=bf16, train.compile=true]}
oquab_dinov2_cifar100: {accuracies: [87.91]}
