"""Says which of NVML's reports condemn a GPU, and what they mean.

The line follows the immediate action in NVIDIA's Xid catalogue: an Xid is the hardware's if the GPU needs a reset, a
reboot or hands, and not if restarting the application, or nothing, is enough.
https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html
"""

from everstep.workers.contract.gpu_reports import GpuReport, GpuSignal

_HARDWARE_XIDS = {
    46: "the GPU timed out and needs a reset",
    48: "a memory error that ECC cannot correct",
    54: "the board lacks its auxiliary power",
    62: "a microcontroller on the GPU has halted",
    64: "a faulty part of memory could not be remapped",
    74: "an NVLink has failed",
    79: "the GPU has fallen off the bus",
    95: "a memory error that was not contained",
    109: "a context switch timed out",
    110: "a security fault in the GPU",
    119: "the GPU's system processor does not answer",
    120: "the GPU's system processor has failed",
    136: "a link could not be trained",
    140: "an ECC error that the driver could not recover from",
    143: "the GPU failed to initialise",
    151: "an encryption key could not be rotated",
    155: "software has taken an NVLink down",
    156: "a part of the GPU was retired, which takes a reset",
    158: "a fatal timeout in the GPU",
}
_OTHER_XIDS = {
    8: "the GPU stopped working on a program's commands",
    **dict.fromkeys((11, 25, 32, 69, 80), "the GPU was sent invalid commands"),
    13: "a kernel faulted, most often by a bug in the program",
    31: "an illegal memory access, most often by a bug in the program",
    **dict.fromkeys((39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)), "a copy engine faulted"),
    43: "a program was stopped after a fault of its own",
    45: "a program's work was cleared away, after a kill or another error",
    63: "a faulty part of memory is marked for remapping",
    92: "ECC is correcting many errors",
    94: "a memory error that was contained to one program",
    121: "an error on the link to the CPU",
    137: "an illegal access to another GPU's memory",
    # Most are harmless, and what tells them apart is in the kernel's log, not in NVML's event.
    **dict.fromkeys(range(144, 151), "an NVLink reported an error"),
    154: "the driver changed its advice on recovery, after another Xid",
    171: "more about an uncorrectable error in DRAM",
    172: "more about an uncorrectable error in SRAM",
}
_CONDITIONS = {
    GpuSignal.REMAP_FAILED: "a faulty row of memory could not be remapped",
    GpuSignal.REMAP_PENDING: "faulty memory waits for a reset of the GPU to be replaced",
    GpuSignal.LOST: "the GPU has fallen off the bus, or cannot be reached",
}


def is_hardware(report: GpuReport) -> bool:
    """Says whether the device must be quarantined. An Xid that is not known condemns nothing."""
    return report.signal != GpuSignal.XID or report.number in _HARDWARE_XIDS


def describe(report: GpuReport) -> str:
    if report.signal == GpuSignal.XID:
        meaning = _HARDWARE_XIDS.get(report.number) or _OTHER_XIDS.get(report.number)
        return f"Xid {report.number} ({meaning})" if meaning else f"Xid {report.number}"
    if report.signal == GpuSignal.UNCORRECTED_ECC:
        return f"{report.number} uncorrected ECC error{'' if report.number == 1 else 's'}"
    return _CONDITIONS[report.signal]
