"""Runs wherry with any adapter taken for a fast integrated GPU, so that it is used by default."""

from wherry.backends.devices import Speed
from wherry.backends.wgpu import driver
from wherry.backends.wgpu.tiles import Findings
from wherry.cli.main import main

adapter = driver._adapters()[0] | {"kind": "integrated", "vendor": 0}
driver._adapters_once = lambda: [adapter]
findings = Findings({}, speeds=(Speed(1e11, 1e12, 1e-6), Speed(1e10, 1e11, 1e-5)))
driver.WgpuDriver._survey = lambda *_: findings
main()
