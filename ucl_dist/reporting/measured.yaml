# What `ucl-dist reproduce NAME WORDS` gave at full size, with seeds from 0.
{}
