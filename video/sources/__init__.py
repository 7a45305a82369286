"""Reading cameras and video files, through PyAV."""
