"""Shows a command the files of a machine with GPUs, in a mount namespace of its own."""

NVIDIA, AMD, INTEL = "0x10de", "0x1002", "0x8086"
# Each key is a folder of the lab, and each value is the place where the command finds it.
MOUNTS = {"pci": "/sys/bus/pci/devices", "driver": "/proc/driver", "class": "/sys/class"}


class Machine:
    def __init__(self, lab):
        lab.need_namespaces()
        self.folder = lab.folder / "machine"

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")

    def add_card(self, vendor, bus, **files):
        """Returns the card's address."""
        address = f"0000:{bus:02x}:00.0"
        for name, content in ({"vendor": vendor, "class": "0x030200"} | files).items():
            self.write(f"pci/{address}/{name}", content)
        return address

    def with_nvidia_cards(self, count):
        """Adds the cards of cuda_driver.c.

        The files follow NVIDIA's open kernel modules: nv_procfs_read_gpu_info in nv-procfs.c, and
        nv_procfs_read_mig_minors in nv-caps.c.
        """
        capabilities = ["config", "monitor"]
        for minor in range(count):
            address = self.add_card(NVIDIA, 1 + minor)
            self.write(f"driver/nvidia/gpus/{address}/information", f"Device Minor: \t {minor}")
            for instance in range(15):
                capabilities.append(f"gpu{minor}/gi{instance}/access")
                capabilities += [f"gpu{minor}/gi{instance}/ci{it}/access" for it in range(8)]
        lines = [f"{name} {minor}" for minor, name in enumerate(capabilities, 1)]
        self.write("driver/nvidia-caps/mig-minors", "\n".join(lines))
        return self

    def command(self, *command):
        """The command also gets its own pids and sockets, so that `ps` sees no other test."""
        present = [name for name in MOUNTS if (self.folder / name).exists()]
        mounts = [f"mount --bind {self.folder / name} {MOUNTS[name]}" for name in present]
        alone = ["unshare", "--mount", "--pid", "--net", "--fork", "--mount-proc"]
        return [*alone, "sh", "-c", " && ".join([*mounts, '"$@"']), "sh", *command]
