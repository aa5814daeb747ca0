def write_report(run, results):
    pass
