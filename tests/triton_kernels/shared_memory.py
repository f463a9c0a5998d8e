"""Where Triton puts a compiled kernel's barriers. The finished kernel no longer says, so this asks again."""

import math
import re
import tempfile

from triton._C.libtriton import ir, nvidia, passes


def allocated(kernel):
    """The lines of the kernel's IR, after Triton's own pass has laid out its shared memory."""
    context = ir.context()
    ir.load_dialects(context)
    nvidia.load_dialects(context)
    with tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file:
        file.write(kernel.asm["ttgir"])
        file.flush()
        module = ir.parse_mlir_module(file.name, context)
    major, minor = re.search(r"\.version (\d+)\.(\d)", kernel.asm["ptx"]).groups()
    manager = ir.pass_manager(context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.convert.add_scf_to_cf(manager)
    passes.gluon.add_inliner(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(
        manager, kernel.metadata.target.arch, int(major + minor)
    )
    manager.run(module, "allocate")
    return module.str_nodebug().splitlines()


def bytes_of(line):
    offset = int(re.search(r"allocation\.offset = (\d+)", line)[1])
    if buffer := re.search(r"local_alloc .*-> !ttg\.memdesc<([\dx]+)x[a-z]+(\d+)", line):
        size = math.prod(map(int, buffer[1].split("x"))) * -(-int(buffer[2]) // 8)
    else:  # an op's scratch space, of which an older Triton tells only the start
        size = int(found[1]) if (found := re.search(r"allocation\.size = (\d+)", line)) else 1
    return range(offset, offset + size)


def overlaps(kernel):
    """Each barrier's bytes that something else gets before `mbarrier.inval`, which PTX leaves undefined."""
    if "mbarrier.init" not in kernel.asm["ptx"]:
        return []
    memory, views, initialised, found = {}, {}, {}, []
    for line in allocated(kernel):
        name = line.split()[0] if line.strip() else None
        if "allocation.offset" in line:
            memory[name] = new = bytes_of(line)
            found += [(old, new) for old in initialised.values() if old[0] in new or new[0] in old]
        elif view := re.search(r"memdesc_index (%\w+)", line):
            views[name] = view[1]
        elif barrier := re.search(r"ttng\.(init|inval)_barrier (%\w+)", line):
            owner = views.get(barrier[2], barrier[2])
            if barrier[1] == "init":
                initialised[owner] = memory[owner]
            else:
                initialised.pop(owner, None)
    return found
