workspace(name = "plml_tf_project")
