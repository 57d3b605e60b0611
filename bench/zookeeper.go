package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/go-zookeeper/zk"
)

var openToAll = zk.WorldACL(zk.PermAll)

func connectZooKeeper(t *trial) (*zk.Conn, error) {
	dial := func(network, addr string, _ time.Duration) (net.Conn, error) { return t.dial(t.ctx, network, addr) }
	conn, _, err := zk.Connect(t.servers.Addrs(), t.ttl, zk.WithDialer(dial), zk.WithLogger(log.New(io.Discard, "", 0)))
	if err == nil {
		t.onClose(conn.Close) // only once its waiters have had their turn: a call that races with Close can hang
	}
	return conn, err
}

func zkLock(t *trial) (lockFunc, error) {
	conn, err := connectZooKeeper(t)
	return func(_ context.Context, name string) (unlockFunc, error) {
		lock := zk.NewLock(conn, "/"+name, openToAll)
		return lock.Unlock, lock.Lock()
	}, err
}

// zkFloor is Create and Delete.
func zkFloor(t *trial) (lockFunc, error) {
	conn, err := connectZooKeeper(t)
	return func(_ context.Context, name string) (unlockFunc, error) {
		path, err := conn.Create("/"+name, nil, zk.FlagEphemeral, openToAll)
		return func() error { return conn.Delete(path, -1) }, err
	}, err
}

// zkPrototype creates a node, watches the one before it and deletes its own. It never
// lists the queue, so it takes every number to have been used, and nobody to give up.
func zkPrototype(t *trial) (lockFunc, error) {
	conn, err := connectZooKeeper(t)
	if err != nil {
		return nil, err
	}
	if _, err = conn.Create("/"+t.prefix, nil, zk.FlagPersistent, openToAll); errors.Is(err, zk.ErrNodeExists) {
		err = nil
	}
	return func(_ context.Context, name string) (unlockFunc, error) {
		dir := "/" + name + "/"
		path, err := conn.Create(dir, nil, zk.FlagEphemeralSequential, openToAll)
		if err != nil {
			return nil, err
		}
		number, err := strconv.Atoi(strings.TrimPrefix(path, dir))
		if _, _, gone, missing := conn.GetW(fmt.Sprintf("%s%010d", dir, number-1)); missing == nil {
			<-gone
		}
		return func() error { return conn.Delete(path, -1) }, err
	}, err
}
