"""Everything that the probe knows of torch. It never imports torch: these hooks go in once the job has."""
