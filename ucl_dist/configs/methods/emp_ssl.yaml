# EMP-SSL (Tong et al.) as Imai et al.'s baseline: their views, memory and optimiser, without negatives.
include: [mcc]
objective: {name: emp_ssl}
