# CORe50, domain-incremental: online, one task for each of the 8 training recordings.
include: [core50_seq]
data: {task_by: recording}
