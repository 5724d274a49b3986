#!/usr/bin/env bash
# Makes the other libraries that torch_npu and vllm-ascend link to, in a folder that has libascendcl.so.
# Each depends on libascendcl.so, so a look-up in one also finds the simulated calls.
set -euo pipefail
folder=${1:?usage: $0 FOLDER}
here=$(dirname "$0")

library() {
    "${CC:-cc}" -shared -fPIC -fexceptions -Wall -Wextra -I"$here/../include" "$2" -o "$folder/lib$1.so" \
        -L"$folder" -Wl,--no-as-needed -lascendcl -Wl,-rpath,\$ORIGIN
}

library acl_op_compiler "$here/torch_npu.c"
library runtime "$here/vllm_ascend.c"
for name in acl_tdt_channel ge_runner graph opapi ascend_hal \
    ascend_dump ascendalog c_sec error_manager ge_common_base mmpa platform profapi register unified_dlog; do
    library "$name" "$here/empty.c"
done
