from vae_accel.cli.main import main

main()
