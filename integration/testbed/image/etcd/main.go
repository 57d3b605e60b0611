// Command etcd is the current etcd server, which Debian does not package.
// It is a module of its own to keep the server's dependencies away from users.
package main

import (
	"os"

	"go.etcd.io/etcd/server/v3/etcdmain"
)

func main() { etcdmain.Main(os.Args) }
