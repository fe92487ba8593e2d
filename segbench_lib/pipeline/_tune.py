def check(params):
    pass


def run(params, devices):
    pass


def workers(params, devices):
    pass


def work(params, device, number):
    pass
