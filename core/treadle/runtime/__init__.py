"""Devices, arrays and launches.

The folder is flat because its parts need each other: a launch takes arrays, and arrays are copied by launches.

Devices and streams     device, peers, streams, waiting, reports, graphs, captures, status, usage
The class `array`       array, with its parts array_exports, array_gradients, array_references and arithmetic
Making arrays           creation (`zeros` and its kin), construction (`array(...)`), host_values, layout
Copies and fills        copying (`copy`), transfer (plain arrays), transfer_kernels, mixed_copies (all others)
Indexed and Fabric      indirect, indexed, fabric, index_kernels
`map`                   mapping, map_cache, elementwise
Other libraries         tensors, cuda_tensors, tensor_rules, exports, loans, shared_gradients
Launches                launch, fast_paths, plan, arguments, argument_arrays, tensor_values, command, loading
Handles                 handles, handle_table, handle_ids
Tapes                   recording, which is all that this package knows of them
The rest                host_calls (functions called from plain Python), timer, startup
"""
