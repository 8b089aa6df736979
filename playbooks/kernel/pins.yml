---
# The kernel playbook and the lab both take their trees from this list.
kernel_pins:
  # Mainline 5.13.12, on which v2alpha stands. Built only if no kernel with BBRv1 is known on the host.
  bbr1:
    git: https://github.com/google/bbr.git
    commit: f428e49b8cb1fbd9b4b4b29ea31b6991d2ff7de1
  # The v2alpha branch at its tag v2alpha-2022-08-28, on 5.13.12.
  bbr2:
    git: https://github.com/google/bbr.git
    commit: a23c4bb59e0c5a505fc0f5cc84c4d095a64ed361
    config: [TCP_CONG_BBR2]
  # The v3 branch while it stood on 6.4.0, the release that the papers use.
  bbr3:
    git: https://github.com/google/bbr.git
    commit: 7542cc7c41c0492a0cdbeb77e295cbfdcd9f5e11
