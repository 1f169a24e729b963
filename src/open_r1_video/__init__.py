from open_r1_video import old_paths

old_paths.install()
