//! A memory manager for Huawei Ascend accelerators and their hosts.
