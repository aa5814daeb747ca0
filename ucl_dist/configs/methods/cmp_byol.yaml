# The same as `-c byol -c cmp`.
include: [byol, cmp]
objective: {name: cmp_byol}
