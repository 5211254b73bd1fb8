# NVIDIA L4
version: 1
name: l4
devices: 1
devices_per_node: 8
memory_gib: 22.4
reserved_gib: 2
tflops: {fp32: 30.3, bf16: 121, fp8: 242}
memory_gb_per_s: 300
within_node: {gb_per_s: 16, latency_us: 10}
between_nodes: {gb_per_s: 1.25, latency_us: 100}
sources:
  - "https://topcpu.net/en/gpu-c/l4-vs-tesla-t4 (tensor rates: 4 and 8 times fp32, as at https://hmc-tech.com/gpu/nvidia-l4-vs-nvidia-t4)"
  - "assumed: 24 GB less ECC, half of PCIe 4.0 x16 through the host, 10 Gb/s Ethernet"
  - "assumed: reserved_gib and the latencies"
