package testbed

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
)

const (
	jars = "/usr/share/java/"
	// Without slf4j-simple ZooKeeper logs nothing; without the Netty jars TLS fails.
	classPath = "CLASSPATH=.:" + jars + "zookeeper.jar:" + jars + "slf4j-simple.jar:" + jars + "netty-codec.jar:" +
		jars + "netty-resolver.jar:" + jars + "commons-cli.jar:" + jars + "guava.jar:" +
		jars + "curator-client.jar:" + jars + "curator-framework.jar:" + jars + "curator-recipes.jar"
)

// lightJVM starts quickly and stays small, at some cost in speed.
var lightJVM = []string{"-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"}

// zooKeeperTLS are settings of both the server and its shell.
var zooKeeperTLS = []string{
	"-Dzookeeper.ssl.keyStore.location=server.pem", "-Dzookeeper.ssl.keyStore.type=PEM",
	"-Dzookeeper.ssl.trustStore.location=ca.pem", "-Dzookeeper.ssl.trustStore.type=PEM",
}

type zooKeeperServer struct{}

func (zooKeeperServer) config(n *Node) []string {
	s := n.setup
	port := "clientPort"
	if s.Spec.TLS {
		port = "secureClientPort"
	}
	tick := cmp.Or(s.Spec.Tick, 200*time.Millisecond).Milliseconds()
	lines := []string{
		fmt.Sprint(port, "=", n.ports[0]), port + "Address=" + n.bind(), "dataDir=./data",
		fmt.Sprint("tickTime=", tick), "initLimit=50", "syncLimit=5", "maxSessionTimeout=60000",
		"maxClientCnxns=0", "admin.enableServer=false", "4lw.commands.whitelist=*",
	}
	if len(s.Nodes) > 1 {
		for _, m := range s.Nodes {
			lines = append(lines, fmt.Sprintf("server.%d=%s:%d:%d", m.id, m.host.ip(), m.ports[1], m.ports[2]))
		}
	}
	return append(lines, s.Spec.Config...)
}

func (zooKeeperServer) command(n *Node) []string {
	spec := n.setup.Spec
	cmd := []string{
		"sh", "-c", `echo "$0" >data/myid; exec "$@"`, fmt.Sprint(n.id),
		"java", "-Dzookeeper.jmx.log4j.disable=true", "-Dorg.slf4j.simpleLogger.showDateTime=true",
		"-Dznode.container.checkIntervalMs=1000", // emptied containers go in a second, not a minute
	}
	if !spec.HostNetwork {
		cmd = append(cmd, lightJVM...)
	}
	if spec.TLS {
		cmd = append(cmd, "-Dzookeeper.serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory")
		cmd = append(cmd, zooKeeperTLS...)
	}
	return slices.Concat(cmd, spec.Args, []string{"org.apache.zookeeper.server.quorum.QuorumPeerMain", "./server.conf"})
}

func (zooKeeperServer) client(n *Node) []string {
	cmd := slices.Concat([]string{"java", "-Dorg.slf4j.simpleLogger.defaultLogLevel=off"}, lightJVM)
	if n.setup.Spec.TLS {
		cmd = append(cmd, "-Dzookeeper.client.secure=true", "-Dzookeeper.clientCnxnSocket=org.apache.zookeeper.ClientCnxnSocketNetty")
		cmd = append(cmd, zooKeeperTLS...)
	}
	return append(cmd, "org.apache.zookeeper.ZooKeeperMain", "-waitforconnection", "-server", n.Addr)
}

func (zooKeeperServer) probe(ctx context.Context, n *Node) (status, error) {
	// A server that is starting can accept a connection and never close it.
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	conn, err := n.dial(ctx)
	if err != nil {
		return status{}, err
	}
	defer conn.Close()
	if _, err := io.WriteString(conn, "srvr"); err != nil {
		return status{}, err
	}
	reply, err := io.ReadAll(conn)
	mode := field(string(reply), "Mode")
	if mode == "" {
		return status{}, cmp.Or(err, fmt.Errorf("not serving: %q", reply))
	}
	version, _, _ := strings.Cut(field(string(reply), "Zookeeper version"), "-")
	return status{version: version, leader: mode != "follower"}, nil
}
