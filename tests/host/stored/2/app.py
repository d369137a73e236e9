import radiofix_node

tag = radiofix_node.start()
for fix in tag:
    tag.send(zone=str(fix.zone), battery=87)
